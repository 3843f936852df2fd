"""What a cluster's users need around a fit: test tensors, a diagnosis of the job, and scaling studies."""
