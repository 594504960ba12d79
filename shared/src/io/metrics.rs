//! CloudWatch metrics, in the embedded format. Each is billed, so none has an issuer dimension.

use jiff::Timestamp;
use keywell_model::stack::Stack;
use serde_json::json;

/// The template's alarms use these names.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Metric {
    IssuersNotReady,
    PrivateKeyUploads,
    SweepLagSeconds,
}

impl Metric {
    pub(crate) fn emit(self, stack: &Stack, value: u64) {
        let name = format!("{self:?}");
        let directive =
            json!({"Namespace": "keywell", "Dimensions": [["Stack"]], "Metrics": [{"Name": name}]});
        let metadata = json!({"Timestamp": Timestamp::now().as_millisecond(), "CloudWatchMetrics": [directive]});
        // CloudWatch wants the object alone on its line, so this goes around the logger.
        println!("{}", json!({"_aws": metadata, "Stack": stack.name, name: value}));
    }
}
