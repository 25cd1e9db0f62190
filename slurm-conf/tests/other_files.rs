//! `slurm.conf`, `cgroup.conf`, `plugstack.conf`, and what `AutoDetect` makes of `gres.conf`.

use gres_mapper::{DeviceMinor, Selector};
use slurm_conf::{
    Detected, GresConf, PlugstackLine, SlurmConf, constrains_devices, managed_gpus, plugstack_lines,
};

fn slurm_conf(text: &str, node: &str) -> SlurmConf {
    SlurmConf::read("slurm.conf", node, &mut |_| Ok(text.to_owned())).unwrap()
}

#[test]
fn a_nodes_line_in_slurm_conf_adds_to_the_defaults_before_it() {
    let text = "TaskPlugin=task/cgroup\nPluginDir=/lib\nPlugStackConfig=stack\n\
        NodeName=DEFAULT Sockets=2 Gres=gpu:a100:no_consume:4(S:0),shard:8\n\
        NodeName=n[1-2] NodeHostname=host[1-2] CoresPerSocket=8\nNodeName=n[2-3] Gres=gpu\n";
    let conf = slurm_conf(text, "n2");
    assert_eq!(conf.gpus.unwrap(), [(Some("a100".to_owned()), 4)]);
    assert_eq!(
        (conf.sockets, conf.cores_per_socket, conf.task_cgroup),
        (Some(2), Some(8), true)
    );
    assert_eq!(
        [conf.plugin_dir.unwrap(), conf.plugstack.unwrap()],
        ["/lib", "stack"]
    );
    assert_eq!(slurm_conf(text, "n3").gpus.unwrap(), [(None, 1)]);
    assert_eq!(slurm_conf(text, "host2").alias.unwrap(), "n2");
    assert_eq!(slurm_conf(text, "other").gpus, None);
}

#[test]
fn constraindevices_in_cgroup_conf() {
    for (text, expected) in [
        ("ConstrainCores=yes", false),
        ("constraindevices=TRUE", true),
        ("ConstrainDevices=no", false),
    ] {
        assert_eq!(
            constrains_devices("cgroup.conf", &mut |_| Ok(text.to_owned())),
            Ok(expected),
            "{text}"
        );
    }
}

#[test]
fn the_lines_of_plugstack_conf() {
    let plugin = PlugstackLine::Plugin {
        number: 3,
        path: "a.so".to_owned(),
        arguments: vec!["x=1".to_owned()],
    };
    let lines =
        plugstack_lines("include d/*\n# optional b.so\noptional a.so x=1 # y=2\r\nrequired");
    assert_eq!(lines, [PlugstackLine::Include("d/*".to_owned()), plugin]);
}

#[test]
fn detected_gpus_stand_in_the_order_of_their_method_and_match_their_lines() {
    let mut gpus = (0..3)
        .map(|n| {
            gres_mapper::Gpu::new(
                gres_mapper::Vendor::Nvidia,
                gres_mapper::DeviceMinor(n.into()),
                gres_mapper::PciAddress::new(0, (n + 1_u16) << 8),
            )
        })
        .collect::<Vec<_>>();
    for (gpu, (minor, model)) in gpus
        .iter_mut()
        .zip([(2, "Tesla T4"), (0, "A100"), (1, "A100")])
    {
        gpu.minor = DeviceMinor(minor);
        gpu.model = model.to_owned();
    }
    for (gres, text, expected, selectors) in [
        ("gpu:3", "AutoDetect=nvml", "2 0 1", &[Selector::Cuda][..]),
        ("gpu:3", "AutoDetect=full", "2 0 1", &[Selector::Cuda]),
        ("gpu:3", "AutoDetect=nvidia", "0 1 2", &[Selector::Cuda]),
        ("gpu:tesla_t4:1", "AutoDetect=nvml", "2", &[Selector::Cuda]),
        ("gpu:v100:3", "AutoDetect=nvml", "2 0 1", &[Selector::Cuda]),
        (
            "gpu:2",
            "AutoDetect=nvml\nName=gpu File=/dev/nvidia[1-2] Flags=opencl_env",
            "2 1",
            &[Selector::Opencl],
        ),
    ] {
        let conf = GresConf::read("gres.conf", "n1", &mut |_| Ok(text.to_owned())).unwrap();
        let declared = slurm_conf(&format!("NodeName=n1 Gres={gres}"), "n1").gpus;
        let detected = Detected::among(&gpus, conf.auto_detect).unwrap();
        let managed = managed_gpus(&conf, declared.as_deref(), Some(detected)).unwrap();
        let minors: Vec<&str> = managed
            .iter()
            .map(|gpu| &gpu.files[0]["/dev/nvidia".len()..])
            .collect();
        assert_eq!(
            (minors.join(" ").as_str(), &managed[0].selectors[..]),
            (expected, selectors),
            "{gres} {text}"
        );
    }
}

#[test]
fn fake_gpus_conf_replaces_detection() {
    let text = "# two\n\nm|4|(null)|0,-1|/dev/nvidia0|MIG-b|amd_gpu_env\nm|4|(null)|-1,0|/dev/nvidia1|(null)";
    let managed = managed_gpus(
        &GresConf::default(),
        None,
        Detected::from_fake_gpus(text).ok(),
    )
    .unwrap();
    assert_eq!(
        [&managed[0].files[0], managed[1].uuid.as_ref().unwrap()],
        ["/dev/nvidia1", "MIG-b"]
    );
    assert_eq!(
        (&managed[0].uuid, &managed[1].selectors[..]),
        (&None, &[Selector::Rocr][..])
    );
    assert!(Detected::from_fake_gpus("m|4").is_err());
}

#[test]
fn a_node_can_turn_detection_off_and_has_at_most_1024_gpus() {
    let read = |text: &str| GresConf::read("gres.conf", "n1", &mut |_| Ok(text.to_owned()));
    assert_eq!(
        read("AutoDetect=nvml\nNodeName=n1 AutoDetect=off")
            .unwrap()
            .auto_detect,
        slurm_conf::AutoDetect::Off
    );
    assert!(read("Name=gpu Count=1024").is_ok());
    assert!(read("Name=gpu Count=1000\nName=gpu Count=100").is_err());
}

#[test]
fn includes_are_bounded_in_depth_number_and_size() {
    let error = |load: &dyn Fn(usize) -> String| {
        let load = &mut |name: &str| Ok(load(name.parse().unwrap()));
        let read = SlurmConf::read("0", "n1", load);
        read.err().map(|error| error.to_string())
    };
    let chain = |last: usize| {
        error(&|file| match file < last {
            true => format!("Include {}", file + 1),
            false => String::new(),
        })
    };
    assert_eq!(chain(15), None);
    assert!(chain(16).unwrap().contains("over 16 deep"));
    let fan = |files: usize, bytes: usize| {
        error(&|file| match file {
            0 => "Include 1\n".repeat(files),
            _ => "#".repeat(bytes),
        })
    };
    assert_eq!([fan(1023, 1), fan(3, 5 << 20)], [None, None]);
    for beyond in [fan(1025, 1), fan(4, 5 << 20)] {
        assert!(beyond.unwrap().contains("over 1024 files or 16 MiB"));
    }
}

#[test]
fn a_comment_may_follow_a_continuation_and_an_escaped_hash_is_none() {
    let conf = slurm_conf(
        "NodeName=n1 \\ # more\n Gres=gpu:a:2,gpu:b:3\nPluginDir=/a\\#b\n",
        "n1",
    );
    assert_eq!(
        (conf.gpu_count(), conf.plugin_dir.unwrap().as_str()),
        (5, "/a#b")
    );
}

#[test]
fn the_log_and_the_nodes_on_one_host() {
    let text = "slurmddebug=error\nSlurmdLogFile=/a SlurmdDebug=info\nNodeName=a[1-2] NodeHostname=h\n\
        NodeName=b[1-2] NodeHostname=h,g\nNodeName=c NodeHostname=d\nNodeName=d";
    let load = &mut |_: &str| Ok(text.to_owned());
    let logging = slurm_conf::Logging::read("slurm.conf", load).unwrap();
    let settings = [logging.file, logging.level, logging.syslog_level];
    assert_eq!(settings.map(Option::unwrap_or_default), ["/a", "info", ""]);
    for (node, others) in [("a2", "a1 b1"), ("b2", ""), ("d", "c")] {
        let found = slurm_conf::nodes_on_its_host("slurm.conf", node, load).unwrap();
        assert_eq!(found.join(" "), others);
    }
}

#[test]
fn the_first_line_of_plugstack_conf_that_slurm_rejects() {
    for (text, number) in [
        (
            "# a\u{a0}\r\n\n\toptional\ta.so b\r\ninclude c\nrequired d",
            None,
        ),
        ("\u{feff}# a", Some(1)),
        ("include a\noptional a.so\u{2003}b", Some(2)),
        ("optional a\0", Some(1)),
        ("# a\r\n\r\n", Some(2)),
        ("optional a.so\r\n", Some(1)),
        ("optional", Some(1)),
        ("optionl a.so", Some(1)),
    ] {
        assert_eq!(
            slurm_conf::rejected_line(text).map(|(number, _)| number),
            number,
            "{text:?}"
        );
    }
}
