// A work loop that beats, names its jobs, drains on SIGTERM and never limps on after an error.
'use strict';

const { setTimeout: sleep } = require('node:timers/promises');
const heartbeat = require('./heartbeat.js');

const JOB_SECONDS = Number(process.env.JOB_SECONDS ?? 1);
const IDLE_SECONDS = 1;

// Node.js exits on an unhandled rejection by default, but a flag or a library can turn that off.
for (const event of ['uncaughtException', 'unhandledRejection']) {
  process.on(event, (error) => {
    console.error(`${event}:`, error);
    process.exit(1);
  });
}

// `on`, not `once`: npm passes its own signal on, and a second one must not cut the job short.
const stop = new AbortController();
for (const signal of ['SIGTERM', 'SIGINT']) {
  process.on(signal, () => stop.abort());
}

async function sendInvoice(number) {
  console.log(`sending invoice ${number}`);
  await sleep(JOB_SECONDS * 1000);
  console.log(`sent invoice ${number}`);
}

async function main() {
  heartbeat.ready();
  for (let number = 1; !stop.signal.aborted; number++) {
    heartbeat.beat();
    await heartbeat.task(`invoice ${number}`, { timeout: 60 }, () => sendInvoice(number));
    await sleep(IDLE_SECONDS * 1000, null, { signal: stop.signal }).catch(() => {});
  }
  console.log('drained');
}

main();
