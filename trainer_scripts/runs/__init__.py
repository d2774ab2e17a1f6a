"""What all training shares: claim, resume, train, publish, upload."""
