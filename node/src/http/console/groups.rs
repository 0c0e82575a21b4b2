//! Consumer groups, with their members, pointers and lag.

use std::sync::Arc;

use asof_proto::v1::{self, Reason, Refusal};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Answer, Nothing, TIMEOUT_MS, state_name};
use crate::{Node, access::Caller};

fn summary(it: &v1::GroupSummary) -> Value {
    json!({
        "name": it.group,
        "state": state_name(it.state().as_str_name()),
        "members": it.members,
        "coordinator": it.coordinator,
    })
}

pub(super) async fn list(node: Arc<Node>, caller: Caller, _: Nothing) -> Answer {
    let request = v1::ListGroupsRequest { timeout_ms: TIMEOUT_MS, ..<_>::default() };
    Ok(node.list_groups(&caller, request).await?.groups.iter().map(summary).collect())
}

#[derive(Deserialize)]
pub(super) struct Wanted {
    group: String,
}

pub(super) async fn show(node: Arc<Node>, caller: Caller, Wanted { group }: Wanted) -> Answer {
    let request = v1::DescribeGroupRequest { group, lag: true, timeout_ms: TIMEOUT_MS };
    let described = node.describe_group(&caller, request).await?;
    if let Some(objection) = described.objection {
        return Err(Refusal::new(Reason::Invalid, objection.message).into());
    }
    let member = |it: &v1::GroupMember| json!({ "id": it.member_id, "client": it.client_id, "host": it.client_host });
    let progress = |it: &v1::Progress| {
        let pointer = it.pointer.clone().unwrap_or_default();
        json!({
            "topic": pointer.topic,
            "partition": pointer.partition,
            "pointer": pointer.offset,
            "committed": pointer.offset.map(|_| pointer.commit_time),
            "start": it.start,
            "end": it.end,
            "frozen": it.frozen,
            "lag": it.lag.unwrap_or(0),
            "member": it.member_id.as_ref().or(it.worker.as_ref()),
        })
    };
    Ok(json!({
        "summary": summary(&described.summary.unwrap_or_default()),
        "generation": described.generation,
        "members": described.members.iter().map(member).collect::<Value>(),
        "progress": described.progress.iter().map(progress).collect::<Value>(),
    }))
}
