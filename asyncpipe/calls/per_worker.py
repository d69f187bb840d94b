def per_worker(make: object) -> object:
    raise NotImplementedError
