"""The cases of `smallops bench`."""

from smallops.tuning import headline, timing


class Headline:
    params = (list(headline.CASES),)
    param_names = ("case",)

    def setup_cache(self):
        return {name: timing.race(rivals()) for name, rivals in headline.CASES.items()}

    setup_cache.timeout = 600

    def track_time(self, seconds, case):
        return seconds[case]["smallops"]

    track_time.unit = "seconds"

    def track_share_of_torch_time(self, seconds, case):
        return seconds[case]["smallops"] / seconds[case]["torch"]

    track_share_of_torch_time.unit = "1 / speed-up"


class Calls:
    """Timed by asv itself, whose statistics let `asv continuous` tell a change from noise."""

    params = (["mul(a, b)", "mul(a, b, out=c)", "handed to torch (grad)"],)
    param_names = ("case",)

    def setup(self, case):
        self.run = headline.CASES[case]()["smallops"]
        self.run(1)

    def time_10000_calls(self, case):  # after a `setup`, asv times each call alone, which would swamp one of 100 ns
        self.run(10_000)


class Memory:
    def setup(self):
        self.run = headline.rl_bookkeeping()["smallops"]

    def peakmem_rl_bookkeeping(self):
        self.run(100)

    def setup_cache(self):
        headline.rl_bookkeeping()  # so that the measured process loads no compiler
