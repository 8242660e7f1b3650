"""`/v1/videos`: jobs that outlive the process that accepted them."""
