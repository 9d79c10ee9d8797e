"""The objectives that an embedding can be trained for."""

from riemtorch.embed.fitting.distortion.fit import DistortionFitter
from riemtorch.embed.fitting.fit import Fitter
from riemtorch.embed.fitting.links.fit import LinksFitter
from riemtorch.embed.fitting.rank.fit import RankFitter

OBJECTIVES: dict[str, type[Fitter]] = {
    "rank": RankFitter,
    "distortion": DistortionFitter,
    "links": LinksFitter,
}
