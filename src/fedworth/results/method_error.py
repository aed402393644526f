from fedworth.results.result import Result


def with_method_margins(result: Result) -> Result:
    return result
