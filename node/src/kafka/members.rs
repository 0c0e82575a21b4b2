//! JoinGroup, SyncGroup, Heartbeat and LeaveGroup: a member's life in its group.

use std::net::SocketAddr;

use asof_kafka::{ErrorCode, Header, heartbeat, join_group, leave_group, sync_group};
use asof_proto::v1;

use super::{
    Door,
    errors::{coordinator_lost, objected},
};

impl Door {
    pub(super) async fn join_group(
        &self,
        request: join_group::Request,
        header: &Header,
        peer: SocketAddr,
    ) -> join_group::Response {
        use join_group::{Member, Protocol, Response};
        let protocol = |Protocol { name, metadata }| v1::Protocol { name, metadata };
        let joined = self.node.join_group(
            &self.caller,
            v1::JoinRequest {
                group: request.group_id,
                member_id: request.member_id.clone(),
                instance_id: request.group_instance_id,
                session_timeout_ms: request.session_timeout_ms.try_into().unwrap_or(0),
                rebalance_timeout_ms: request.rebalance_timeout_ms.try_into().unwrap_or(0),
                protocol_type: request.protocol_type,
                protocols: request.protocols.into_iter().map(protocol).collect(),
                client_id: header.client_id.clone().unwrap_or_default(),
                client_host: format!("/{}", peer.ip()),
                require_member_id: header.version >= 4,
                can_skip_assignment: header.version >= 9,
                timeout_ms: 0,
            },
        );
        let member = |v1::JoinedMember { member_id, instance_id, metadata }| Member {
            member_id,
            group_instance_id: instance_id,
            metadata,
        };
        let mut response = match joined.await {
            Ok(joined) => Response {
                throttle_time_ms: 0,
                error_code: objected(joined.objection.as_ref()),
                generation_id: joined.generation,
                protocol_type: joined.protocol_type,
                protocol_name: joined.protocol_name,
                leader: joined.leader,
                skip_assignment: joined.skip_assignment,
                member_id: joined.member_id,
                members: joined.members.into_iter().map(member).collect(),
            },
            Err(error) => Response {
                error_code: coordinator_lost(error),
                member_id: request.member_id,
                ..Response::default()
            },
        };
        // Older versions have no null for it.
        if header.version < 7 {
            response.protocol_name.get_or_insert_default();
        }
        response
    }

    pub(super) async fn sync_group(&self, request: sync_group::Request) -> sync_group::Response {
        use sync_group::{Assignment, Response};
        let assignment =
            |Assignment { member_id, assignment }| v1::Assignment { member_id, assignment };
        let synced = self.node.sync_group(
            &self.caller,
            v1::SyncRequest {
                group: request.group_id,
                member: Some(v1::Membership {
                    member_id: request.member_id,
                    instance_id: request.group_instance_id,
                    generation: request.generation_id,
                }),
                protocol_type: request.protocol_type,
                protocol_name: request.protocol_name,
                assignments: request.assignments.into_iter().map(assignment).collect(),
                timeout_ms: 0,
            },
        );
        match synced.await {
            Ok(synced) => Response {
                throttle_time_ms: 0,
                error_code: objected(synced.objection.as_ref()),
                protocol_type: synced.protocol_type,
                protocol_name: synced.protocol_name,
                assignment: synced.assignment,
            },
            Err(error) => Response { error_code: coordinator_lost(error), ..Response::default() },
        }
    }

    pub(super) async fn heartbeat(&self, request: heartbeat::Request) -> heartbeat::Response {
        let heard = self.node.group_heartbeat(
            &self.caller,
            v1::HeartbeatRequest {
                group: request.group_id,
                member: Some(v1::Membership {
                    member_id: request.member_id,
                    instance_id: request.group_instance_id,
                    generation: request.generation_id,
                }),
                timeout_ms: 0,
            },
        );
        let error_code =
            heard.await.map_or_else(coordinator_lost, |heard| objected(heard.objection.as_ref()));
        heartbeat::Response { throttle_time_ms: 0, error_code }
    }

    pub(super) async fn leave_group(
        &self,
        request: leave_group::Request,
        version: i16,
    ) -> leave_group::Response {
        use leave_group::{Member, MemberResponse, Request, Response};
        let Request { group_id: group, member_id, mut members } = request;
        let is_for_one = version < 3;
        if is_for_one {
            members.push(Member { member_id, ..Member::default() });
        }
        let leaver = |member: Member| v1::Leaver {
            member_id: member.member_id,
            instance_id: member.group_instance_id,
            objection: None,
        };
        let members = members.into_iter().map(leaver).collect();
        let left = match self
            .node
            .leave_group(&self.caller, v1::LeaveRequest { group, members, timeout_ms: 0 })
            .await
        {
            Ok(left) => left,
            Err(error) => {
                return Response { error_code: coordinator_lost(error), ..Response::default() };
            }
        };
        let member = |leaver: v1::Leaver| MemberResponse {
            error_code: objected(leaver.objection.as_ref()),
            member_id: leaver.member_id,
            group_instance_id: leaver.instance_id,
        };
        let members: Vec<_> = left.members.into_iter().map(member).collect();
        let error_code = match (objected(left.objection.as_ref()), members.first()) {
            (ErrorCode::NONE, Some(only)) if is_for_one => only.error_code,
            (code, _) => code,
        };
        Response { throttle_time_ms: 0, error_code, members }
    }
}
