"""What a call may draw from: the seeds that the workflow gave, and generators that it shares."""
