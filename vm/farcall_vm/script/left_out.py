"""numpy's public functions that a script cannot call, and why."""

import numpy as np

LEFT_OUT = {
    "a script cannot reach files; pass the data in, and return the result": """
        fromfile fromregex genfromtxt load loadtxt save savetxt savez savez_compressed
    """,
    "it reads or exposes raw memory, which a script does not share with its caller": """
        from_dlpack frombuffer fromstring isfortran may_share_memory nested_iters require
        shares_memory
    """,
    "it reads or changes the settings of the process": """
        get_include get_printoptions getbufsize geterr geterrcall info printoptions
        set_printoptions setbufsize seterr seterrcall show_config show_runtime test
    """,
    "a tensor holds no dates": """
        busday_count busday_offset datetime_as_string datetime_data is_busday isnat
    """,
    "it makes an np.matrix; use np.asarray or np.block": "asmatrix bmat",
    "it makes text; use an f-string": """
        array2string array_repr array_str base_repr binary_repr einsum_path
        format_float_positional format_float_scientific mintypecode typename
    """,
    "numpy would call back into the script; write a loop or a comprehension": """
        apply_along_axis apply_over_axes fromfunction frompyfunc mask_indices piecewise vectorize
    """,
    "a server's numpy may lack it; use np.min and np.max, or np.argsort": "minmax top_k",
    "it has a successor: np.result_type, np.isin or np.trapezoid": "common_type in1d trapz",
}


def why_left_out(function: object) -> str | None:
    for reason, names in LEFT_OUT.items():
        if any(vars(np).get(name, LEFT_OUT) is function for name in names.split()):
            return reason
    if getattr(function, "__self__", None) is np.random.mtrand._rand or function is np.random.seed:
        return "it uses numpy's global generator; draw from np.random.default_rng(seed)"
    if isinstance(function, type) and function.__module__.startswith("numpy.random"):
        return "make a generator with np.random.default_rng(seed), or Generator(PCG64(seed))"
    return None
