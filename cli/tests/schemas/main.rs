//! The schema registry, on real processes. Tests that need no faults share one cluster.

#[path = "../support/mod.rs"]
mod support;

mod api;
mod commands;
mod faults;
#[allow(dead_code)]
#[path = "../kafka/client.rs"]
mod kafka;
mod rest;
mod validation;

use support::TestCluster;

#[test]
fn a_healthy_cluster_keeps_contracts() {
    let cluster = TestCluster::start(3);
    api::versions_are_registered_found_and_deleted(&cluster);
    api::levels_decide_what_is_compatible(&cluster);
    api::references_are_followed_and_protected(&cluster);
    api::bad_requests_are_refused_in_confluents_form(&cluster);
    api::an_import_keeps_its_ids(&cluster);
    validation::a_bad_record_refuses_its_batch_through_either_door(&cluster);
    validation::the_rust_client_encodes_and_decodes_with_serde(&cluster);
    commands::schemas_are_managed_from_files(&cluster);
    commands::json_goes_in_and_comes_out(&cluster);
    faults::racing_registrations_agree(&cluster);
    faults::an_export_makes_the_same_registry_elsewhere(&cluster);
}
