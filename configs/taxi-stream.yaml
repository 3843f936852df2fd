# New York's green taxi trips of January to April 2023, taken a day at a time after a warm-up of two weeks.
# docs/guides/studies.md says where to get the files.
rank: 10
tensors:
  trips:
    path: data/green_tripdata_2023-0[1-4].parquet
    loss: poisson
    modes:
      origin: {column: PULocationID, names: &zones {path: data/taxi_zone_lookup.csv, key: LocationID, show: Zone}}
      destination: {column: DOLocationID, names: *zones}
      hour: {column: lpep_pickup_datetime, part: hour}
      day: {column: lpep_pickup_datetime, every: 1d, from: 2023-01-01, until: 2023-05-01}
stream:
  mode: day
  warmup: 14
