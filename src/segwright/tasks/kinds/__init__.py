"""What is learnt: each module ties a task's targets and loss to the loop."""
