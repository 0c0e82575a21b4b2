//! Plain HTTP to one node and no other.

use super::PATIENCE;

/// A client that takes no status for an error, and uses no proxy.
pub fn http_agent() -> ureq::Agent {
    let config = ureq::Agent::config_builder().http_status_as_error(false).proxy(None);
    config.timeout_global(Some(PATIENCE)).build().into()
}

/// The status and body of `GET path` from `address`.
pub fn http_get(address: &str, path: &str) -> Result<(u16, String), ureq::Error> {
    let mut response = http_agent().get(format!("http://{address}{path}")).call()?;
    Ok((response.status().as_u16(), response.body_mut().read_to_string()?))
}
