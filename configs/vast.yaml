# Card and loyalty purchases in the invented town of the VAST Challenge 2014 (Mini-Challenge 2), coupled on
# who bought and where. Put the challenge's two tables beside this file.
rank: 10
tensors:
  card:
    path: cc_data.csv
    encoding: cp1252
    loss: poisson
    modes:
      person: {columns: [FirstName, LastName]}
      place: location
      hour: {column: timestamp, part: hour}
  loyalty:
    path: loyalty_data.csv
    encoding: cp1252
    loss: poisson
    modes:
      person: {columns: [FirstName, LastName]}
      place: location
      day: {column: timestamp, every: 1d}
