version: 3
session: golden
parties:
  - {role: guest, id: 9999, public_key: "fedbus-public-1.PXtyiix2t6Huj-6zk1eMd2eTPYTe9C87BrgfFT3HR13m7L3S1LjbUcVS0sD1YZKvk-ShLLkp1yL4OuOEhKeO29fQ"}
  - {role: host, id: 10000, public_key: "fedbus-public-1.CjGFJcT942J9COXf2FXM_F131vzp-VvH-wPo5PlPygLTeqbKscMjzDo3XoG22L-cEvMQsf2XVVhajiS56Dr0aohU", former_keys: ["fedbus-public-1.V5PiEBkWhbnljC2B5cBYO3OTH3poGGkW2yQopEz4ES-2_plV_qob4zwWJjp2Ud96ZPMxLJiYH4jcIYeRHLw8Ff27"]}
max_message_size: 4KiB
window: 1MiB
state_dir: state
timeouts: {join: 1m, peer: 1m, broker: 60}
staging: {limit: 1GiB, keep_tags: 2, fsync: false, keep_for: 36500d}
unsealed: false
aggregation: {min_parties: 2}
serialization: {send_code_to: [host]}
egress: [{to: [guest, host], names: ["*"], columns: ["*"], max_size: 1MiB, masked: false}]
