# Arrivals at the bike stations of three Norwegian cities, coupled on the hour. The data are the cities' own (NLOD 2.0),
# as the MatCoupLy package prepares them: a row for each station, and a column for each hour since 2021-01-01 UTC.
# Put the three tables beside this file.
rank: 4
nonnegative: true
tensors:
  oslo:
    path: oslo.csv.gz
    loss: gaussian
    absent: zero
    modes:
      oslo_station: station_id
      time: {across: rest, unit: h, origin: 2021-01-01, every: 1h, empty_bins: drop}
  bergen:
    path: bergen.csv.gz
    loss: gaussian
    absent: zero
    modes:
      bergen_station: station_id
      time: {across: rest, unit: h, origin: 2021-01-01, every: 1h, empty_bins: drop}
  trondheim:
    path: trondheim.csv.gz
    loss: gaussian
    absent: zero
    modes:
      trondheim_station: station_id
      time: {across: rest, unit: h, origin: 2021-01-01, every: 1h, empty_bins: drop}
