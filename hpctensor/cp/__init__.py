"""What is fitted: factors, their constraints, and the tensors that share them. It knows no data and no keys."""
