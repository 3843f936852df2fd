# A year of purchases in a grocery chain's five busiest stores, coupled with the products that those stores put on
# display. docs/guides/studies.md says where to get the files.
rank: 7
tensors:
  purchases:
    path: data/transactions.parquet
    loss: poisson
    where: {store_id: &stores [292, 356, 367, 381, 406]}
    modes:
      product: {column: product_id, names: {path: data/products.parquet, key: product_id, show: product_type}}
      store: store_id
      day: {column: transaction_timestamp, every: 1d, from: 2017-01-02, until: 2018-01-01}
  promotions:
    path: data/promotions.parquet
    loss: poisson
    where: {store_id: *stores, display_location: {not: "0"}}
    modes:
      store: store_id
      display: display_location
      # Weeks are numbered, and week 2 began on 2 January. Each is the sum of its days.
      week: {column: week, unit: w, origin: 2016-12-19, every: 7d, from: 2017-01-02, of: day}
