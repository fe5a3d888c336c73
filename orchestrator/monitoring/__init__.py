"""What a run tells about itself while it runs: status, notices, metrics and the timeline."""
