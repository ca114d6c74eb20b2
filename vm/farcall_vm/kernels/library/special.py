"""scipy.special, where the process has scipy. It is imported by the first program to need it."""

import importlib
from typing import Any

import numpy as np

from farcall_vm.errors import InvalidArgument, NotFound
from farcall_vm.kernels.declaring import Function, host_kernels

PREFIX = "scipy.special."

# The ufuncs, by their numbers of inputs and outputs.
UFUNCS = {
    (1, 1): """
        bei beip ber berp cbrt cosdg cosm1 cotdg dawsn digamma ellipe ellipk ellipkm1 entr erf erfc
        erfcinv erfcx erfi erfinv exp1 exp10 exp2 expi expit expm1 exprel gamma gammaln gammasgn i0
        i0e i1 i1e it2struve0 itmodstruve0 itstruve0 j0 j1 k0 k0e k1 k1e kei keip ker kerp kolmogi
        kolmogorov log1p log_expit log_ndtr loggamma logit ndtr ndtri ndtri_exp rgamma round sindg
        spence tandg wofz wrightomega y0 y1 zetac
    """,
    (1, 2): "fresnel it2i0k0 it2j0y0 iti0k0 itj0y0 modfresnelm modfresnelp shichi sici",
    (1, 4): "airy airye itairy kelvin",
    (2, 1): """
        agm beta betaln binom boxcox boxcox1p chdtr chdtrc chdtri chdtriv ellipeinc ellipkinc
        elliprc eval_chebyc eval_chebys eval_chebyt eval_chebyu eval_hermite eval_hermitenorm
        eval_laguerre eval_legendre eval_sh_chebyt eval_sh_chebyu eval_sh_legendre expn gammainc
        gammaincc gammainccinv gammaincinv hankel1 hankel1e hankel2 hankel2e huber hyp0f1 inv_boxcox
        inv_boxcox1p iv ive jv jve kl_div kn kv kve mathieu_a mathieu_b modstruve owens_t pdtr pdtrc
        pdtri pdtrik poch powm1 pseudo_huber rel_entr smirnov smirnovi stdtr stdtridf stdtrit struve
        tklmbda xlog1py xlogy yn yv yve
    """,
    (2, 2): "pbdv pbvv pbwa",
    (2, 4): "ellipj",
    (3, 1): """
        bdtr bdtrc bdtri bdtrik bdtrin besselpoly betainc betaincc betainccinv betaincinv btdtria
        btdtrib chndtr chndtridf chndtrinc chndtrix elliprd elliprf elliprg eval_gegenbauer
        eval_genlaguerre fdtr fdtrc fdtri fdtridfd gdtr gdtrc gdtria gdtrib gdtrix hyp1f1 hyperu
        log_wright_bessel lpmv nbdtr nbdtrc nbdtri nbdtrik nbdtrin nctdtr nctdtridf nctdtrinc
        nctdtrit nrdtrimn nrdtrisd obl_cv pro_cv radian voigt_profile wright_bessel
    """,
    (3, 2): """
        mathieu_cem mathieu_modcem1 mathieu_modcem2 mathieu_modsem1 mathieu_modsem2 mathieu_sem
    """,
    (4, 1): """
        elliprj eval_jacobi eval_sh_jacobi hyp2f1 ncfdtr ncfdtri ncfdtridfd ncfdtridfn ncfdtrinc
    """,
    (4, 2): "obl_ang1 obl_rad1 obl_rad2 pro_ang1 pro_rad1 pro_rad2",
    (5, 2): "obl_ang1_cv obl_rad1_cv obl_rad2_cv pro_ang1_cv pro_rad1_cv pro_rad2_cv",
}
_STUBS: dict[tuple[int, bool], Function] = {
    (1, True): lambda x, out=None: ...,
    (2, True): lambda x1, x2, out=None: ...,
    (3, True): lambda x1, x2, x3, out=None: ...,
    (4, True): lambda x1, x2, x3, x4, out=None: ...,
    (1, False): lambda x: ...,
    (2, False): lambda x1, x2: ...,
    (3, False): lambda x1, x2, x3: ...,
    (4, False): lambda x1, x2, x3, x4: ...,
    (5, False): lambda x1, x2, x3, x4, x5: ...,
}


def _check_spheroidal(name: str, m: Any, n: Any, c: Any, *_: Any) -> None:
    if not np.all((abs(m) <= 100) & (c >= 0) & (abs(n) + 2 * c <= 190)):
        raise InvalidArgument(f"{name} needs m <= 100, c >= 0 and n + 2 * c <= 190")


def _check_mathieu(name: str, m: Any, q: Any, *_: Any) -> None:
    if not np.all((abs(m) <= 1e4) & (abs(q) <= 1e6)):
        raise InvalidArgument(f"{name} needs |m| <= 1e4 and |q| <= 1e6")


# By a name's first word. Past these bounds, scipy writes beyond tables of a fixed size.
_CHECKS: dict[str, Function] = {
    "obl": _check_spheroidal,
    "pro": _check_spheroidal,
    "mathieu": _check_mathieu,
}


def _find(name: str) -> Any:
    try:
        special = importlib.import_module("scipy.special")
    except ImportError:
        raise NotFound(f"{name} needs scipy where it runs: install farcall[scipy] there") from None
    if not hasattr(special, bare := name.removeprefix(PREFIX)):
        raise NotFound(f"{name} is not in the version of scipy that is installed where it runs")
    function = getattr(special, bare)
    if (check := _CHECKS.get(bare.partition("_")[0])) is None:
        return function

    def checked(*args: Any, **options: Any) -> Any:
        check(name, *(np.asarray(arg, float) for arg in args))
        return function(*args, **options)

    return checked


def _kernels(names: str, stub: Function, **traits: Any) -> None:
    host_kernels(" ".join(PREFIX + name for name in names.split()), stub, _find, **traits)


for (_inputs, _outputs), _names in UFUNCS.items():
    _kernels(_names, _STUBS[_inputs, _outputs == 1], outputs=_outputs)

_kernels("softmax log_softmax", lambda x, axis=None: ...)
_kernels("logsumexp", lambda a, axis=None, b=None, keepdims=False, return_sign=False: ...)
_kernels("sinc softplus", lambda x: ...)
_kernels("zeta", lambda x, q=None, out=None: ...)
_kernels("polygamma", lambda n, x: ..., converters={"n": None})
_kernels("multigammaln", lambda a, d: ...)
_kernels("lambertw", lambda z, k=0, tol=1e-08: ..., converters={"k": None})
# Without `exact`, whose integers have no limit.
_kernels("factorial", lambda n: ..., converters={"n": None})
_kernels("perm", lambda N, k: ..., converters={"N": None, "k": None})
_kernels("comb", lambda N, k, *, repetition=False: ..., converters={"N": None, "k": None})
