"""Where a rank stands among the others."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Placement:
    """Replicas share out each batch, and a replica's stages share out the model. Only a pipeline has several stages."""

    rank: int = 0
    ranks: int = 1
    stages: int = 1

    @property
    def replicas(self) -> int:
        return self.ranks // self.stages

    # The order of DeepSpeed's topology: a stage's replicas are neighbours, since they exchange the most.
    @property
    def replica(self) -> int:
        return self.rank % self.replicas

    @property
    def stage(self) -> int:
        return self.rank // self.replicas

    @property
    def is_first_stage(self) -> bool:
        return self.stage == 0

    @property
    def is_last_stage(self) -> bool:
        return self.stage == self.stages - 1

    def rank_of_stage(self, stage: int) -> int:
        return stage * self.replicas + self.replica
