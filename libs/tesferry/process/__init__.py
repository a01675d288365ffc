"""What every tesferry process needs: logging and cancellation."""
