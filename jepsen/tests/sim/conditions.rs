//! The checker of conditions catches each bug that is planted in them.

use asof_jepsen::{
    check::Anomaly::NotLinearizable, schedule::Action::Hold, sim::Simulation,
    workloads::Workload::Conditions,
};
use asof_raft::Bug;

use crate::{Told, workload_exposes};

fn calm(sim: &mut Simulation) -> Told {
    sim.act([Hold(2000)])
}

#[test]
fn ignoring_the_expected_offset_is_not_linearizable() {
    workload_exposes(Conditions, Bug::IgnoreExpectedOffset, NotLinearizable, calm);
}

#[test]
fn ignoring_the_claim_is_not_linearizable() {
    workload_exposes(Conditions, Bug::IgnoreClaim, NotLinearizable, calm);
}
