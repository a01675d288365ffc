"""The checks of `tesferry doctor`. They go through the code that a task goes through."""
