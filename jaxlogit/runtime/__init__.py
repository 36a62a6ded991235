"""The machine: precision, tiles, threads, devices, memory and progress."""
