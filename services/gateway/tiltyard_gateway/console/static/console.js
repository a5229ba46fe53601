// Every page works without these modules. They add what would otherwise take a reload, and keep
// what a reload would lose.

import { postFormsInPlace } from "./actions.js";
import { voteByKey } from "./ballot.js";
import { keepConversation } from "./conversation.js";
import { keepDrafts } from "./drafts.js";
import { followServer } from "./live.js";
import { reviewWhileTyping } from "./review.js";
import { followOtherTabs } from "./session.js";

// A page from the back-forward cache may be stale, or belong to someone who has signed out.
addEventListener("pageshow", (event) => event.persisted && location.reload());

followOtherTabs();
reviewWhileTyping();
keepDrafts();
document.querySelectorAll("[data-conversation]").forEach(keepConversation);
postFormsInPlace();
voteByKey();
followServer();
