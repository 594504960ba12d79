//! The real planner and the real run, over a cluster and a stack in memory.

mod flags;
mod life;
mod machine;
mod promises;
mod world;
