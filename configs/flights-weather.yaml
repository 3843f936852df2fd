# Which weather goes with which delays? Counts of late departures from New York in 2013, coupled on the day with
# the weather at its airports. docs/guides/studies.md says where to get the files.
rank: 4
starts: 8  # Several minima fit almost equally well.
tensors:
  delays:
    path: data/flights.csv.zip
    timezone: America/New_York
    where: {dep_delay: {above: 60}}
    loss: poisson
    modes:
      day: &day {column: time_hour, every: 1d, from: 2013-01-01, until: 2014-01-01}
      hour: {column: time_hour, part: hour}
      carrier: {column: carrier, names: {path: data/airlines.csv, key: carrier, show: name}}
  weather:
    path: data/weather.csv
    timezone: America/New_York
    where: {wind_speed: {below: 100}}  # One reading is 1,048 mph.
    modes:
      day: *day
      measure: {across: [temp, humid, precip, wind_speed, visib, pressure], standardize: true}
