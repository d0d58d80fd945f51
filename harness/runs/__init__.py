"""Work outside a campaign, which has no score."""
