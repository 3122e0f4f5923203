// The status page's entry. Each part draws itself whenever `state` changes.

import "./caller.js";
import "./health.js";
import "./replicas.js";
import "./traffic.js";
import "./adapters.js";
import "./usage.js";
import "./compare.js";
import { poll } from "./poll.js";

poll();
