"""The cases of `smallops bench`."""

from smallops.tuning import headline, timing


class Headline:
    params = (list(headline.CASES),)
    param_names = ("case",)

    def setup_cache(self):
        return {name: timing.race(rivals()) for name, rivals in headline.CASES.items()}

    setup_cache.timeout = 600

    def track_time(self, seconds, case):
        return seconds[case]["smallops"] * 1e9

    track_time.unit = "ns"

    def track_share_of_torch_time(self, seconds, case):
        return seconds[case]["smallops"] / seconds[case]["torch"]

    track_share_of_torch_time.unit = "of torch's time"
