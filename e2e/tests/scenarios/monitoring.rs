//! Health, metrics and logs.

use std::collections::BTreeSet;

use holdfast_e2e::lab::tools;

use crate::prelude::*;

fn metric_names(text: &str) -> BTreeSet<&str> {
    text.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_')
        .filter(|word| word.starts_with("holdfast_"))
        .map(|word| word.trim_end_matches("_bucket"))
        .collect()
}

#[test]
fn metrics_tell_what_happened_and_every_query_and_doc_names_real_ones() {
    scenario(|| {
        let lab = without_proxy();
        let holder = lab.serve_web("");
        lab.move_to(&BOTH, "n3");
        lab.crash("n3");
        let heir = lab.moved(&BOTH, &["n3"]);
        let scrape = |node: &str, program| lab.monitor(node, program, "/metrics").unwrap();
        let agent = scrape(&heir, AGENT);
        let operators =
            lab.operators().iter().map(|node| scrape(node, OPERATOR)).collect::<String>();
        for line in [
            r#"holdfast_address_held{address="192.0.2.64",link="eth0",service_namespace="default",service_name="web"} 1"#,
            "holdfast_failovers_total 2",
            r#"holdfast_outage_seconds_count{planned="false"} 2"#,
        ] {
            assert!(agent.contains(line), "{line}\n{agent}");
        }
        assert!(operators.contains(r#"holdfast_pool_used{pool="lan"} 2"#), "{operators}");
        let moves = operators
            .lines()
            .filter_map(|line| line.strip_prefix(r#"holdfast_moves_total{reason="StandIn"} "#));
        assert!(moves.map(|count| count.parse::<f64>().unwrap()).sum::<f64>() >= 1.0);
        assert_eq!(lab.monitor(&holder, AGENT, "/healthz").as_deref(), Some("ok\n"));

        let both = agent + &operators;
        let declared =
            both.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split_once(' '));
        let real: BTreeSet<_> = declared
            .map(|(name, kind)| format!("{name}{}", if kind == "counter" { "_total" } else { "" }))
            .collect();
        let read = |file| std::fs::read_to_string(tools::repository().join(file)).unwrap();
        assert_eq!(
            metric_names(&read("docs/operations.md")),
            real.iter().map(String::as_str).collect()
        );
        let alerts = read("config/monitoring/alerts.yaml");
        let dashboard = read("config/monitoring/dashboard.json");
        for text in [&alerts, &dashboard] {
            assert!(
                metric_names(text).len() > 5
                    && metric_names(text).iter().all(|name| real.contains(*name)),
                "{:?}",
                metric_names(text)
            );
        }
        let panels = items(&serde_json::from_str::<Value>(&dashboard).unwrap()["panels"]);
        let rules: Vec<_> = panels
            .iter()
            .flat_map(|panel| items(&panel["targets"]))
            .map(|target| json!({"record": "query", "expr": target["expr"]}))
            .collect();
        let file = tools::write(
            "queries.json",
            json!({"groups": [{"name": "dashboard", "rules": rules}]}).to_string(),
        );
        net::shell(SWITCH, &format!("promtool check rules {file}"));
    });
}

/// Asks the lab's Prometheus.
fn ask(path: &str, query: &str) -> Value {
    let mut curl = tools::command("curl");
    curl.args([
        "--silent",
        "--noproxy",
        "*",
        "--get",
        "--data-urlencode",
        &format!("query={query}"),
        &format!("http://127.0.0.1:9090/api/v1/{path}"),
    ]);
    serde_json::from_str::<Value>(&tools::attempt(&mut curl, "").out).unwrap_or_default()["data"]
        .take()
}

#[test]
fn a_real_prometheus_gives_every_panel_a_number_and_every_alert_its_reason() {
    scenario(|| {
        let lab = Setup::default().start();
        let agents = lab.nodes.iter().map(|node| lab.expose(node, AGENT));
        let targets = Vec::from_iter(
            agents.chain(lab.operators().iter().map(|node| lab.expose(node, OPERATOR))),
        );
        let config = json!({
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [tools::repository().join("config/monitoring/alerts.yaml")],
        "scrape_configs": [{"job_name": "holdfast", "static_configs": [{"targets": targets}]}],
        });
        let mut prometheus = tools::command("prometheus");
        prometheus
            .arg(format!("--config.file={}", tools::write("prometheus.json", config.to_string())));
        prometheus.args([
            &format!("--storage.tsdb.path={}/prometheus", sandbox::WORK),
            "--web.listen-address=127.0.0.1:9090",
        ]);
        lab.run.launch(SWITCH, "prometheus", prometheus);

        let holder = lab.serve_web("");
        let entries = Vec::from_iter((10..20).map(
            |number| json!({"name": format!("e{number}"), "address": format!("192.0.2.{number}")}),
        ));
        lab.apply_pool("out", &format!("egress: {}", json!(entries)));
        lab.apply_pool("astray", "addresses: [nonsense]");
        lab.create_service("picky", &annotated("holdfast.dev/pool: none"));
        lab.set_endpoints("single", &[&holder], &[]);
        lab.api
            .must(service("single", &format!("spec: {{{ONLY_V4}, externalTrafficPolicy: Local}}")));
        lab.set_endpoints("empty", &[], &[]);
        lab.api.must(service("empty", &format!("spec: {{{ONLY_V4}}}")));
        let wanted = [
            ("HoldfastAddressDown", "empty", "NoEndpoint"),
            ("HoldfastAddressesUnprotected", "single", "NoStandby"),
            ("HoldfastPoolNotReady", "", "InvalidEntry"),
            ("HoldfastServicesWaiting", "", "NoPool"),
        ];
        until("exactly the right alerts are pending, with their reasons", || {
            let alerts = items(&ask("alerts", "")["alerts"]);
            let is_pending = |(name, service, reason): &(&str, &str, &str)| {
                alerts.iter().any(|alert| {
                    alert["labels"]["alertname"] == *name
                        && alert["labels"]["service_name"].as_str().unwrap_or_default() == *service
                        && text(&alert["annotations"]["summary"]).contains(reason)
                })
            };
            alerts.len() == wanted.len() && wanted.iter().all(is_pending)
        });

        LAN.cut(&holder);
        lab.moved(&BOTH, &[&holder]);
        let dashboard =
            std::fs::read_to_string(tools::repository().join("config/monitoring/dashboard.json"))
                .unwrap();
        for panel in items(&serde_json::from_str::<Value>(&dashboard).unwrap()["panels"]) {
            // This lab has neither routers nor a balanced control plane.
            let may_be_empty = ["BGP sessions", "API servers", "API errors"]
                .iter()
                .any(|start| text(&panel["title"]).starts_with(start));
            until(&format!("the panel {} has numbers", panel["title"]), || {
                let result = ask("query", &text(&panel["targets"][0]["expr"]))["result"].take();
                let is_number = |series: &Value| {
                    text(&series["value"][1]).parse::<f64>().is_ok_and(f64::is_finite)
                };
                result.as_array().is_some_and(|all| {
                    (may_be_empty || !all.is_empty()) && all.iter().all(is_number)
                })
            });
        }
    });
}

#[test]
fn nothing_is_logged_or_written_at_rest_and_logs_can_be_json() {
    scenario(|| {
        let lab = Setup { operator_arguments: &["--log-format=json"], ..Setup::bare() }.start();
        lab.serve_web("");
        until("the pool has counted", || {
            lab.api.get(Kind::Pool, "lan")["status"]["used"] == 2
                && lab.api.events("web").matches("is given to").count() == 2
        });
        let logs = || {
            lab.run
                .list()
                .iter()
                .filter(|key| [AGENT, OPERATOR].contains(&key.1.as_str()))
                .map(|key| lab.run.log(&key.0, &key.1))
                .collect::<Vec<_>>()
        };
        let before = logs();
        throughout(seconds(1), "no line is logged", || logs() == before);
        lab.take_requests();
        throughout(seconds(15), "no line is logged", || logs() == before);
        let requests = lab.take_requests();
        assert!(
            !requests.is_empty() && requests.iter().all(|request| request.resource == "leases"),
            "{requests:?}"
        );
        let lines: Vec<Value> = lab
            .run
            .log(&lab.leader(), OPERATOR)
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect();
        assert!(lines.iter().any(|line| line["address"] == V4 && line["reason"] == "Allocated"));

        lab.lose_api_server();
        lab.run.stop("n1", AGENT);
        lab.run.start("n1", AGENT);
        until("it is alive", || lab.monitor("n1", AGENT, "/healthz").is_some());
        assert_eq!(lab.monitor("n1", AGENT, "/readyz"), None);
    });
}
