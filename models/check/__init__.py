"""`reelserve check`: tests this machine, then runs each model beside its stock pipeline."""
