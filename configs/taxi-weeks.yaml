# Four weeks of New York's green taxi trips, one tensor each, coupled on the hour of the week. The weeks share their
# rhythms, and each has its own places. docs/guides/studies.md says where to get the files.
rank: 10
nonnegative: true
tensors:
  week1:
    path: data/green_tripdata_2023-01.parquet
    loss: gaussian
    modes:
      time: {column: lpep_pickup_datetime, part: hour_of_week, from: 2023-01-02, until: 2023-01-09}
      origin1: {column: PULocationID, names: &zones {path: data/taxi_zone_lookup.csv, key: LocationID, show: Zone}}
      destination1: {column: DOLocationID, names: *zones}
  week2:
    path: data/green_tripdata_2023-01.parquet
    loss: gaussian
    modes:
      time: {column: lpep_pickup_datetime, part: hour_of_week, from: 2023-01-09, until: 2023-01-16}
      origin2: {column: PULocationID, names: *zones}
      destination2: {column: DOLocationID, names: *zones}
  week3:
    path: data/green_tripdata_2023-01.parquet
    loss: gaussian
    modes:
      time: {column: lpep_pickup_datetime, part: hour_of_week, from: 2023-01-16, until: 2023-01-23}
      origin3: {column: PULocationID, names: *zones}
      destination3: {column: DOLocationID, names: *zones}
  week4:
    path: data/green_tripdata_2023-01.parquet
    loss: gaussian
    modes:
      time: {column: lpep_pickup_datetime, part: hour_of_week, from: 2023-01-23, until: 2023-01-30}
      origin4: {column: PULocationID, names: *zones}
      destination4: {column: DOLocationID, names: *zones}
