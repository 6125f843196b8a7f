"""From the loss of one example to a lot's clipped sum, in little memory."""
