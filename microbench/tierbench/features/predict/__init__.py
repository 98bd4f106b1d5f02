"""`predict`: gives a network's bound and estimate on devices that files describe."""
