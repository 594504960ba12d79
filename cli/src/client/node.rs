//! The calls of a control plane node, whose role may write one source and wait for nothing.

use keywell_model::keys::{KeySet, NodeSource, PublicKey};
use keywell_model::stack::layout::Input;
use keywell_model::{Result, state};

use super::source::Source;
use super::stack::Issuer;
use super::upload::Upload;
use crate::base::{ClusterId, Keys};

impl Issuer<'_> {
    /// `None` also if someone has put anything else there.
    pub async fn node_source(&self, node: &str) -> Result<Option<NodeSource>> {
        let stored = self.stack.read(&Input::Keys(node).key(self.name)).await?;
        Ok(stored.and_then(|object| serde_json::from_slice(&object.body).ok()))
    }

    pub async fn put_node_source(&self, node: &str, source: &NodeSource) -> Result<()> {
        Upload::new(Input::Keys(node), state::encode(source)).send(self).await.map(drop)
    }

    /// Makes an ordinary source of one key, unless that source is another cluster's.
    pub async fn put_key(&self, source: &str, key: PublicKey) -> Result<()> {
        let keys = Keys { set: KeySet { keys: vec![key] }, cluster: ClusterId::default() };
        let source = Source { name: source.to_owned(), keys, replace: false };
        source.upload(self, None, false).await?.send(self).await.map(drop)
    }

    pub async fn delete_source(&self, source: &str) -> Result<()> {
        self.stack.delete(&Input::Keys(source).key(self.name)).await
    }
}
