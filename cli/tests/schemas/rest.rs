//! The registry's REST API on one node, and schemas to give it.

use serde_json::{Value, json};

use crate::support::{TestCluster, eventually, http_agent};

pub const MEDIA_TYPE: &str = "application/vnd.schemaregistry.v1+json";

/// The body of a request with an Avro record of these fields.
pub fn avro(name: &str, fields: Value) -> Value {
    json!({ "schema": json!({ "type": "record", "name": name, "fields": fields }).to_string() })
}

/// One field, `id`, of this type.
pub fn with_id(name: &str, kind: &str) -> Value {
    avro(name, json!([{ "name": "id", "type": kind }]))
}

#[derive(Clone)]
pub struct Rest {
    address: String,
    agent: ureq::Agent,
}

impl Rest {
    pub fn new(cluster: &TestCluster, node: u32) -> Self {
        Self { address: cluster.node(node).spec.http_listen.clone(), agent: http_agent() }
    }

    /// Sends `request`, such as "GET /subjects", once. Gives its status and body.
    #[track_caller]
    pub fn raw(&self, request: &str, content_type: &str, body: &str) -> (u16, String) {
        let (method, path) = request.split_once(' ').unwrap();
        let request = ureq::http::Request::builder()
            .method(method)
            .uri(format!("http://{}{path}", self.address))
            .header("content-type", content_type);
        let mut response = self.agent.run(request.body(body).unwrap()).unwrap();
        assert_eq!(response.headers()["content-type"], MEDIA_TYPE, "{path}");
        (response.status().as_u16(), response.body_mut().read_to_string().unwrap())
    }

    /// The answer, or the error's code and message.
    #[track_caller]
    pub fn once(&self, request: &str, body: &Value) -> Result<Value, (u64, String)> {
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let (status, answer) = self.raw(request, MEDIA_TYPE, &body);
        let answer: Value = serde_json::from_str(&answer).unwrap();
        if status == 200 {
            return Ok(answer);
        }
        let code = answer["error_code"].as_u64().unwrap();
        assert!(code.to_string().starts_with(&status.to_string()), "{status}: {answer}");
        Err((code, answer["message"].as_str().unwrap().to_owned()))
    }

    /// Waits out "busy" and "frozen", which a node that is starved of processor time may say.
    #[track_caller]
    pub fn call(&self, request: &str, body: &Value) -> Result<Value, (u64, String)> {
        eventually("the registry is live", || match self.once(request, body) {
            Err(passing @ (50003 | 50004, _)) => Err(passing),
            answer => Ok(answer),
        })
    }

    #[track_caller]
    pub fn send(&self, request: &str, body: &Value) -> Value {
        self.call(request, body).unwrap()
    }

    #[track_caller]
    pub fn ok(&self, request: &str) -> Value {
        self.send(request, &Value::Null)
    }

    /// Asserts the error's code, and gives its message.
    #[track_caller]
    pub fn refuses(&self, request: &str, body: &Value, code: u64) -> String {
        let error = self.call(request, body).expect_err(request);
        assert_eq!(error.0, code, "{request}: {}", error.1);
        error.1
    }

    #[track_caller]
    pub fn fails(&self, request: &str, code: u64) {
        self.refuses(request, &Value::Null, code);
    }

    /// The schema's id.
    #[track_caller]
    pub fn register(&self, subject: &str, body: &Value) -> u32 {
        self.send(&format!("POST /subjects/{subject}/versions"), body)["id"].as_u64().unwrap()
            as u32
    }
}
