"""What is measured. Each module has the `ROWS` of one kind of job."""
