"""What the backends share, whatever their framework."""
