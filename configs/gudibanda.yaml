# The settings with which Gudibanda et al. ran coupled CP-OPT: L-BFGS with a memory of 3, one random start,
# a tolerance of 1e-4, nonnegative factors, weights of 1 and a ridge of 1. Here they couple two weeks
# of New York taxi trips on the hour of the week. Put the Taxi and Limousine Commission's green taxi records
# for January 2023 beside this file, or name them with --set path=FILE.
rank: 10
nonnegative: true
ridge: 1
init: random
starts: 1
solver: {method: lbfgs, memory: 3, tolerance: 1e-4}
tensors:
  week1:
    path: green_tripdata_2023-01.parquet
    loss: gaussian
    weight: 1
    modes:
      time: {column: lpep_pickup_datetime, part: hour_of_week, from: 2023-01-02, until: 2023-01-09}
      origin1: PULocationID
      destination1: DOLocationID
  week2:
    path: green_tripdata_2023-01.parquet
    loss: gaussian
    weight: 1
    modes:
      time: {column: lpep_pickup_datetime, part: hour_of_week, from: 2023-01-09, until: 2023-01-16}
      origin2: PULocationID
      destination2: DOLocationID
