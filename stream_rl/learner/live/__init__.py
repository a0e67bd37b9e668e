"""From gateways' replies and anyone's rewards to a batch's live episodes."""
