// Three Asof nodes on loopback in single-address mode. They end when this process does.

import { execFile, spawn } from 'node:child_process'
import { once } from 'node:events'
import { mkdtempSync, openSync, rmSync } from 'node:fs'
import { createServer } from 'node:net'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import { promisify } from 'node:util'

/** @param {number} count */
async function freeAddresses(count) {
  const servers = Array.from({ length: count }, () => createServer().listen(0, '127.0.0.1'))
  await Promise.all(servers.map((server) => once(server, 'listening')))
  const bound = servers.map((server) => /** @type {{port: number}} */ (server.address()))
  await Promise.all(servers.map((server) => once(server.close(), 'close')))
  return bound.map(({ port }) => `127.0.0.1:${port}`)
}

/**
 * @param {string} binary
 * @returns The nodes' processes, by Kafka address, and the URL of a node's schema registry.
 */
export async function startCluster(binary) {
  const directory = mkdtempSync(join(tmpdir(), 'asof-event-bus-'))
  const addresses = await freeAddresses(12)
  const [peer, native, kafka, http] = [0, 3, 6, 9].map((at) => addresses.slice(at, at + 3))
  const nodes = new Map(
    kafka.map((address, i) => {
      const flags = [
        `--id=${i + 1}`,
        `--data=${join(directory, `node-${i + 1}`)}`,
        `--peers=${peer.map((at, j) => `${j + 1}=${at}`)}`,
        `--listen=${native[i]}`,
        `--kafka-listen=${address}`,
        `--http-listen=${http[i]}`,
        '--kafka-single-address',
      ]
      const log = openSync(join(directory, `node-${i + 1}.log`), 'w')
      return [address, spawn(binary, ['serve', ...flags], { stdio: ['ignore', log, log] })]
    }),
  )
  process.on('exit', (status) => {
    nodes.forEach((node) => node.kill('SIGKILL'))
    if (status === 0) rmSync(directory, { recursive: true, maxRetries: 5 })
    else console.error(`The nodes' data and logs are in ${directory}`)
  })
  await promisify(execFile)(binary, ['status', '--wait', `--servers=${native}`, '--timeout=60s'])
  return { nodes, registry: `http://${http[0]}` }
}
