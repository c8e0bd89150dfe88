//! Reaching the cluster as kubectl would.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, anyhow};
use holdfast_cluster::call::{Call, Kind};
use holdfast_cluster::client;
use holdfast_crds::names::NAMESPACE;
use kube::api::{DynamicObject, ListParams};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config, Resource};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::bundle::Archive;

const PAGE: u32 = 500;
/// The binding has the same name wherever Holdfast is installed, and names the namespace.
pub const OPERATORS_BINDING: &str =
    "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings/holdfast-operator";

/// The user may not do that.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Forbidden(String);

/// Takes what the user may not read as empty.
pub fn if_allowed<T: Default>(result: anyhow::Result<T>) -> anyhow::Result<T> {
    result.or_else(|error| if error.is::<Forbidden>() { Ok(T::default()) } else { Err(error) })
}

#[derive(clap::Args)]
#[command(next_help_heading = "As in kubectl")]
pub struct Options {
    /// The kubeconfig file [default: $KUBECONFIG, or ~/.kube/config]
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context to use
    #[arg(long, global = true)]
    context: Option<String>,
    /// The kubeconfig's cluster to use
    #[arg(long, global = true)]
    cluster: Option<String>,
    /// The kubeconfig's user to use
    #[arg(long, global = true)]
    user: Option<String>,
    /// The API server's URL
    #[arg(short, long, global = true, value_name = "URL")]
    server: Option<http::Uri>,
    /// The user to impersonate
    #[arg(long = "as", global = true, value_name = "USER")]
    impersonate: Option<String>,
    /// The namespace of a Service or a pod
    #[arg(short, long, global = true)]
    pub namespace: Option<String>,
    /// How long to wait for one request
    #[arg(long, global = true, default_value = "30s", value_parser = crate::duration)]
    request_timeout: Duration,
    /// Read this support bundle in place of a cluster
    #[arg(long, global = true, value_name = "FILE", help_heading = "Options")]
    bundle: Option<PathBuf>,
}

enum Source {
    Cluster(Client),
    Bundle(Archive),
}

pub struct Access {
    source: Source,
    pub server: http::Uri,
    /// The user's namespace.
    pub namespace: String,
    /// The namespace that Holdfast is installed in.
    pub home: String,
    timeout: Duration,
}

impl Options {
    pub async fn connect(&self) -> anyhow::Result<Access> {
        if let Some(file) = &self.bundle {
            let archive = Archive::open(file)
                .with_context(|| format!("{} is no support bundle", file.display()))?;
            return Ok(Access {
                server: http::Uri::default(),
                namespace: self.namespace.clone().unwrap_or("default".into()),
                home: archive.summary.namespace.clone(),
                timeout: Duration::MAX,
                source: Source::Bundle(archive),
            });
        }
        let choice = KubeConfigOptions {
            context: self.context.clone(),
            cluster: self.cluster.clone(),
            user: self.user.clone(),
        };
        let mut config =
            match self.kubeconfig.as_ref().map_or_else(Kubeconfig::read, Kubeconfig::read_from) {
                Ok(file) => Config::from_custom_kubeconfig(file, &choice).await?,
                Err(error) => match Config::incluster() {
                    Ok(config) if self.kubeconfig.is_none() => config,
                    _ => anyhow::bail!("{error}: set KUBECONFIG or --kubeconfig"),
                },
            };
        config.cluster_url = self.server.clone().unwrap_or(config.cluster_url);
        config.auth_info.impersonate = self.impersonate.clone().or(config.auth_info.impersonate);
        let server = config.cluster_url.clone();
        let namespace = self.namespace.clone().unwrap_or(config.default_namespace.clone());
        let timeout =
            if self.request_timeout.is_zero() { Duration::MAX } else { self.request_timeout };
        let mut access = Access {
            source: Source::Cluster(config.try_into()?),
            server,
            namespace,
            home: NAMESPACE.into(),
            timeout,
        };
        let binding = if_allowed(access.get(OPERATORS_BINDING).await)?.unwrap_or_default();
        if let Some(home) = binding["subjects"][0]["namespace"].as_str() {
            access.home = home.into();
        }
        Ok(access)
    }
}

pub fn path(kind: Kind) -> String {
    DynamicObject::url_path(&client::resource(kind), None)
}

impl Access {
    pub fn archive(&self) -> Option<&Archive> {
        if let Source::Bundle(archive) = &self.source { Some(archive) } else { None }
    }

    /// Returns nothing if there is no such object or kind.
    async fn send(&self, request: http::Request<Vec<u8>>) -> anyhow::Result<Option<Value>> {
        match &self.source {
            Source::Cluster(client) => self.wait_for(client.request(request)).await,
            Source::Bundle(archive) if request.method() == http::Method::GET => {
                Ok(archive.read(request.uri()))
            }
            Source::Bundle(_) => anyhow::bail!("a bundle cannot be changed: leave --bundle out"),
        }
    }

    /// Reads a log, or a page of a pod.
    pub async fn text(&self, path: &str) -> anyhow::Result<String> {
        let Source::Cluster(client) = &self.source else { anyhow::bail!("a bundle has no pods") };
        let request = http::Request::get(path).body(Vec::new())?;
        self.wait_for(client.request_text(request)).await?.context("not found")
    }

    async fn wait_for<T>(
        &self,
        answer: impl Future<Output = kube::Result<T>>,
    ) -> anyhow::Result<Option<T>> {
        let answer = tokio::time::timeout(self.timeout, answer).await;
        match answer.map_err(|_| anyhow!("{} does not answer", self.server))? {
            Ok(value) => Ok(Some(value)),
            Err(kube::Error::Api(status)) if status.code == 404 => Ok(None),
            Err(kube::Error::Api(status)) if status.code == 403 => {
                Err(anyhow!(Forbidden(status.message)))
            }
            Err(kube::Error::Api(status)) => Err(anyhow!(status.message)),
            Err(error) => {
                Err(anyhow!("cannot reach {}: {}", self.server, anyhow!(error).root_cause()))
            }
        }
    }

    pub async fn call(&self, call: Call) -> anyhow::Result<Option<Value>> {
        self.send(client::request(&call)?).await
    }

    pub async fn get(&self, path: &str) -> anyhow::Result<Option<Value>> {
        self.send(http::Request::get(path).body(Vec::new())?).await
    }

    /// Deletes an object in the foreground, so that it is gone only when its dependents are.
    pub async fn delete(&self, path: &str) -> anyhow::Result<()> {
        self.send(
            http::Request::delete(format!("{path}?propagationPolicy=Foreground"))
                .body(Vec::new())?,
        )
        .await
        .map(drop)
    }

    /// Returns nothing if the kind is not installed.
    pub async fn try_list<T: DeserializeOwned>(
        &self,
        path: &str,
        mut params: ListParams,
    ) -> anyhow::Result<Option<Vec<T>>> {
        let mut all = Vec::new();
        params.limit = Some(PAGE);
        loop {
            let Some(mut page) = self.send(kube::core::Request::new(path).list(&params)?).await?
            else {
                return Ok(None);
            };
            for item in serde_json::from_value::<Option<Vec<Value>>>(page["items"].take())?
                .into_iter()
                .flatten()
            {
                let name =
                    format!("{path}/{}", item["metadata"]["name"].as_str().unwrap_or_default());
                match holdfast_cluster::read::read(item) {
                    Ok(object) => all.push(object),
                    Err(error) => {
                        eprintln!(
                            "warning: {name} cannot be read, and is left out ({error}): correct it or delete it"
                        )
                    }
                }
            }
            match page["metadata"]["continue"].as_str() {
                None | Some("") => return Ok(Some(all)),
                token => params.continue_token = token.map(String::from),
            }
        }
    }

    pub async fn list<T: DeserializeOwned>(&self, path: &str) -> anyhow::Result<Vec<T>> {
        Ok(self.try_list(path, ListParams::default()).await?.unwrap_or_default())
    }

    /// Lists one of Holdfast's own kinds.
    pub async fn ours<T: DeserializeOwned>(&self, kind: Kind) -> anyhow::Result<Vec<T>> {
        self.try_list(&path(kind), ListParams::default())
            .await?
            .context("Holdfast is not installed in this cluster: apply its manifests first")
    }
}
