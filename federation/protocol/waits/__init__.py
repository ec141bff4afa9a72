"""What a blocked call waits for, and when it must give up."""
