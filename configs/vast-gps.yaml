# Two weeks of GPS fixes from a company's cars and trucks, from the VAST Challenge 2014, Mini-Challenge 2.
# docs/guides/studies.md says where to get the file.
rank: 50
tensors:
  fixes:
    path: data/gps.csv
    loss: poisson
    modes:
      weekday: {column: Timestamp, part: weekday}
      time: {column: Timestamp, part: time_of_day, every: 30min}
      place: {columns: [lat, long], every: 0.002}
      vehicle: id
