"""What every layer uses: errors, limits, dtypes, threads and progress."""
