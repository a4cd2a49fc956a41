"""The three ways to bring the ranks together: on one host, on two, or as an MPI job."""
