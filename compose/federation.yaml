# What the demo's containers share. docker-compose.yml sets the variables.
session: ${SESSION}
parties: [guest:9999, host:10000, arbiter:10000]
party: ${PARTY}
timeouts: {connect: 2m}
