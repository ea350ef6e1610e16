"""Running a capture's operations again in float64, with no rounding to their own formats between them.

An audit asks whether each operation is right for the inputs that it was given. A replay asks what the whole run would
have computed without rounding. `operations.py` computes one record, and `memory.py` carries results to later records:

    memory = Memory()
    for record in capture:
        inputs = [memory.read(x, outside)[0] if is_read else blank(x) for x, is_read in inputs_of(record)]
        for result in replayed(record, inputs).results:
            memory.write(result.stored, widened(result.stored) if result.exact is None else result.exact, record)

"Exact" in this package and its users means these float64 values.
"""
