"""From the loss of one example to a lot's clipped sum, without holding its gradients."""
