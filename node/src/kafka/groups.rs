//! DescribeGroups, ListGroups and DeleteGroups.

use asof_kafka::{ErrorCode, delete_groups, describe_groups, list_groups};
use asof_proto::v1::{self, GroupState};

use super::{
    Door, distinct, each,
    errors::{Failure, coordinator_lost, objected},
};
use crate::access::Resource;

pub(super) fn state_name(summary: &v1::GroupSummary) -> &'static str {
    match summary.state() {
        GroupState::CompletingRebalance if summary.coordinator_assigns => "Reconciling",
        state => classic_state_name(state),
    }
}

fn classic_state_name(state: GroupState) -> &'static str {
    match state {
        GroupState::Unspecified => "",
        GroupState::Empty => "Empty",
        GroupState::PreparingRebalance => "PreparingRebalance",
        GroupState::CompletingRebalance => "CompletingRebalance",
        GroupState::Stable => "Stable",
        GroupState::Dead => "Dead",
    }
}

impl Door {
    pub(super) async fn describe_groups(
        &self,
        request: describe_groups::Request,
    ) -> describe_groups::Response {
        use describe_groups::{Group, Member, Response};
        let member = |member: v1::GroupMember| Member {
            member_id: member.member_id,
            group_instance_id: member.instance_id,
            client_id: member.client_id,
            client_host: member.client_host,
            member_metadata: member.metadata,
            member_assignment: member.assignment,
        };
        let shows_rights = request.include_authorized_operations;
        let groups = distinct(request.groups).into_iter().map(|group_id| async move {
            let group = group_id.clone();
            let request = v1::DescribeGroupRequest { group, lag: false, timeout_ms: 0 };
            let mut none = Group { group_id, ..Group::default() };
            if shows_rights {
                none.authorized_operations =
                    self.authorized_operations(Resource::Group(&none.group_id));
            }
            let described = match Box::pin(self.node.describe_group(&self.caller, request)).await {
                Ok(described) => described,
                Err(error) => return Group { error_code: coordinator_lost(error), ..none },
            };
            let summary = described.summary.unwrap_or_default();
            Group {
                error_code: objected(described.objection.as_ref()),
                group_state: classic_state_name(summary.state()).to_owned(),
                protocol_type: summary.protocol_type,
                protocol_data: described.protocol_name,
                members: described.members.into_iter().map(member).collect(),
                ..none
            }
        });
        Response { throttle_time_ms: 0, groups: each(groups.collect()).await }
    }

    /// Clients ask every broker and merge the answers, so each lists only its own.
    pub(super) async fn list_groups(&self, request: list_groups::Request) -> list_groups::Response {
        use list_groups::{Group, Response};
        let local = !self.options.is_single_address;
        let Ok(listed) = self
            .node
            .list_groups(&self.caller, v1::ListGroupsRequest { local, timeout_ms: 0 })
            .await
        else {
            let error_code = ErrorCode::COORDINATOR_LOAD_IN_PROGRESS;
            return Response { error_code, ..Response::default() };
        };
        let [states, types] = [request.states_filter, request.types_filter].map(|filter| {
            let wanted = filter.iter().map(|name| name.trim().to_ascii_lowercase());
            let wanted: std::collections::BTreeSet<_> = wanted.collect();
            move |name: &str| wanted.is_empty() || wanted.contains(&name.to_ascii_lowercase())
        });
        let groups = listed.groups.into_iter().map(|summary| Group {
            group_state: state_name(&summary).to_owned(),
            group_id: summary.group,
            protocol_type: summary.protocol_type,
            group_type: if summary.coordinator_assigns { "consumer" } else { "classic" }.to_owned(),
        });
        let is_wanted = |group: &Group| states(&group.group_state) && types(&group.group_type);
        Response { groups: groups.filter(is_wanted).collect(), ..Response::default() }
    }

    pub(super) async fn delete_groups(
        &self,
        request: delete_groups::Request,
    ) -> delete_groups::Response {
        let results = distinct(request.groups_names).into_iter().map(|group_id| async move {
            let request = v1::DeleteGroupRequest { group: group_id.clone(), timeout_ms: 0 };
            let error_code = match Box::pin(self.node.delete_group(&self.caller, request)).await {
                Ok(deleted) => objected(deleted.objection.as_ref()),
                Err(error) => Failure::of_group(error).code,
            };
            delete_groups::GroupResponse { group_id, error_code }
        });
        delete_groups::Response { throttle_time_ms: 0, results: each(results.collect()).await }
    }
}
